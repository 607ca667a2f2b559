"""The ClientApp: honest or malicious training on one node."""
