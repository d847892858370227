"""What is switched on in this process, and how gradpdb stays out of the program's way."""
