"""Code-excited linear prediction of 8 kHz speech, with recurrent quantizers."""
