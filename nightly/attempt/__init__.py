"""Builds and checks jobs on given inputs. It writes no public tag, and does not know why the inputs were chosen."""
