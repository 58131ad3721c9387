"""Files and processes, as the operating system offers them."""
