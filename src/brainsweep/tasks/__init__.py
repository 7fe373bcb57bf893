"""The kinds of task: how each reads its targets, scores outputs and turns them into predictions."""
