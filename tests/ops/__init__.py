"""Every op on both tiers, against values from outside tensord."""
