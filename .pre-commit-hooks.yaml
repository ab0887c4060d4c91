- id: torchferry-check
  name: torchferry check
  description: List the lines that would break on a Mac. `args` gives the options and the program.
  entry: torchferry check
  # The program needs the project's own packages, which an environment of pre-commit's would lack.
  language: system
  types_or: [python, jupyter]
  pass_filenames: false
  require_serial: true
