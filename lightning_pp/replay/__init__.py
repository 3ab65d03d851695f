"""Running one step on several ranks by record and replay. See docs/design.md."""
