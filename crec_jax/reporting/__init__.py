"""Tables, pages and statistics that several commands share."""
