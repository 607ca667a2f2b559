"""The tables of names that travel with this app, for its server and its nodes alike."""

from attacks import ATTACKS, TRIGGERS
from flwr_sepal.lab import Catalog
from strategies import DEFENSES

CATALOG = Catalog(ATTACKS, TRIGGERS, DEFENSES)
