"""What can be known of a call before its addresses are: who sends what to whom."""
