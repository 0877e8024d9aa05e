"""The native functions. They trust their arguments, and each is compiled when it is first needed."""
