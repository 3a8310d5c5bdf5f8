"""Turns a schema, a regex or an EBNF into a grammar that is known to compile."""
