"""The intermediate representation: nodes, ops with their rules, and the plain interpreter."""

from graphc.ir import elementwise as elementwise  # fills in the operators of `Node`
