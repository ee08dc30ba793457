"""The guards that a recipe of version 4 describes. No search writes them.

They check only the first static node that each input reaches. A stored recipe must give the model
that it gave, so this code must go on emitting the same nodes in the same order.
"""
