"""Makes drawn rows keep their rules and their time grid. Declared rules must hold, and found ones should.

A row that breaks a rule gets the gentlest remedy that works. It exchanges a category with another row, or is
drawn again, or else has single values moved.

mender      which rules are checked when, and which remedy a row gets
draft       rows as vectors, with what it costs to move each value
exchange    swaps a category between two rows
repair      searches for the smallest moves that mend a row
candidates  the values that one such move may try
clock       puts times on their grid
"""
