"""The one way to the wire: a call passes the gate, gets a plan, and is run."""
