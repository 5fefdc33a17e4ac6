"""What can be known of a kernel's integers, whatever it will run on."""
