"""What a rank's code calls: kernels, collectives and the update.

An export holds a copy of this folder. So it imports only torch, the standard library and, by relative names, itself,
and it registers nothing with torch that a second copy in the same process could not register again.

In autopar the attribute `rank` is the public function, so `import autopar.rank.x as x` fails. Use `from`.
"""
