# lcmm's side of lcmm_select.py.

source("lcmm_models.R")
request <- read_request()
table <- read.csv(request$case$file)

set.seed(1)
one_class_seconds <- cpu_seconds(one_class <- lcmm_model(request$case, 1, table)())
seconds_per_start <- vapply(request$sizes, function(G) {
  model <- lcmm_model(request$case, G, table)
  cpu_seconds(for (start in seq_len(request$starts)) model(B = call("random", one_class), maxiter = 30)) / request$starts
}, 0)
write_reply(list(one_class_seconds = one_class_seconds, seconds_per_start = seconds_per_start))
