"""Proposes rules that some rows keep, or come near to keeping. Whether a rule holds is for a judge to say.

There are two judges. `method/rules.py` proposes from a model's samples and lets the real units vote with
noise. `evaluation/rules/` proposes from the real rows and tests them exactly.

proposal      the two forms of a rule, their text, and how eager the search is
columns       one number against another, or against the row before
combinations  values that never meet
sums          linear identities
times         the grid that times lie on
ladders       a choice of limits, for a judge that cannot read them off the real rows
"""
