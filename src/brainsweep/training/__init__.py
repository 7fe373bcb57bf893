"""Network training, on labels and by self-supervised pretraining. Both run in the resumable loop of `loop`."""
