"""What an attack and a trigger are given, and what they hand back."""
