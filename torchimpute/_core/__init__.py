"""The parts of the pipeline, in plain torch. Tensors in, tensors out: no frames, files or modules.

Notation, used throughout:

    x           a table in the user's units, with NaN at its gaps; (rows, columns)
    z           the same rows encoded: standardized, categories one-hot, 0 at the gaps;
                (rows, features)
    observed    True where z holds evidence; (rows, features)
    hidden      observed cells that `fit` holds out; `shown` are the other observed cells
    donors      the encoded reference rows with their gaps filled; (donors, features)
    known       True where a donor's cell was observed rather than guessed; None if all were
    neighbors   indices into donors, nearest first, -1 where there are too few; (rows, K)
    n_gaps      an upper bound on the unobserved features of any row in a chunk

The arithmetic that reaches a result is float64, whatever the input's dtype. Products then do not
cancel, and a Gram matrix bears any useful penalty. Only the search screens in float32, and it
guards itself against the caller's TF32 and autocast settings.
"""
