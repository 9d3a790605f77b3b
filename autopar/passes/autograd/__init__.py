"""The passes for steps whose backward is started by the user's own autograd: the ordinary loop, and `ap.wrap`."""
