"""Names of the records that the experiment's harness adds to messages. No defense sees them."""

BRIEFING = "harness"
"""A ConfigRecord. Out: the federation's size, the images' shape, the classes' names, and for
attackers their rank and numbers. Back: who the node is, and how long it trained."""

TRIGGER = "harness-trigger"
"""An ArrayRecord with the parameters of a learned trigger, out to attackers and back."""
