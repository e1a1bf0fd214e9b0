"""Every rule about event time: timestamp validation, watermarks, lateness and idleness."""
