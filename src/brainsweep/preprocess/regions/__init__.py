"""Segment a T1 scan into FreeSurfer's regions with a published network, and measure their volumes."""
