"""From requests to tokens. `host` decides what runs when, and `device` holds the compiled programs."""
