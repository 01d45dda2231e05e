"""Arrays and trees: what every other package builds on."""
