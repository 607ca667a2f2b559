"""The three defenses of the library, each with the parts that it alone uses."""
