"""3D encoders that third parties pretrained and published."""
