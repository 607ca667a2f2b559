"""The default defense, as the app runs it."""

import flwr_sepal


class Sepal(flwr_sepal.Sepal):
    """The app sets clean data aside whatever the defense, so here Sepal uses it only on request."""

    use_clean_data: bool = False
    """Make and check repairs on the server's clean data."""
