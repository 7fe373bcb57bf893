"""The methods' implementations. Their settings are in `brainsweep.config.methods`, and `factory` joins the two."""
