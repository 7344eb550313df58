"""Between Python values and stored bytes: encoding, compression, encryption and hashes."""
