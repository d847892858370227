"""What recording keeps, all of it owned by one `Recording`; and the stack of each new node."""
