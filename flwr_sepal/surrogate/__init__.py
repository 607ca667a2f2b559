"""SuDA's surrogate data: labelled noise that the server and the clients share."""
