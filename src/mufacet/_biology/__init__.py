"""From clusters to biology: statistics on arrays, and readers of the tables that they need."""
