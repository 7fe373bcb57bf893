"""The 3D vision transformer of arXiv 2606.08164, which MAE and JEPA pretrain.

Background patches are excluded from attention and pooling, so they are never computed. A batch is the concatenation of
its volumes' foreground tokens.
"""
