"""The drill: faults in every part of a working plane, and a proof from its history that the promises held."""
