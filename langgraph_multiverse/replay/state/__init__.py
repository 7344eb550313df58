"""What is known of a replay while it runs. The hooks, the responders and the turn source all report here."""
