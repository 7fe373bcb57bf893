"""Speeds as ratios, measured side by side with the stock tools."""
