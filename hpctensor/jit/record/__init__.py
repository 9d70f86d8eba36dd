"""Recording a jitted call: its logs, where they are cut, and the shortcut for pure functions."""
