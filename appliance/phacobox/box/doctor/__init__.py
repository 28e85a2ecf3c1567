"""`phacobox doctor`: acceptance checks of a unit, each with advice for its failure."""
