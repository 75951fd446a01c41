"""Feeds the server input that is nearly right, and checks that each gets a proper answer.

A generator builds what a client would send, and now and then puts something hostile in one place.
So most inputs get past protobuf and the first checks, to where the bugs are.
"""
