"""Self-supervised pretraining of the 3D vision transformer, by MAE or JEPA, in one process or several."""
