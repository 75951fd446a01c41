"""Many clients use every feature of one server for a long time, and some give up or die."""
