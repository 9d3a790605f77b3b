"""From a few specs to a layout for every value, and a collective wherever two layouts differ."""
