"""A population of small, random federations, on which the default defense is fitted and judged."""
