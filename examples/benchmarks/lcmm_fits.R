# lcmm's side of lcmm_fits.py.

source("lcmm_models.R")
request <- read_request()
case <- request$case
table <- read.csv(case$file)
model <- lcmm_model(case, table = table)

# The reference estimates must give the reference likelihood, or this is another model.
at_reference <- model(B = case$estimates$value, maxiter = 0)
stopifnot(
  length(at_reference$best) == case$expected$n_parameters,
  abs(at_reference$loglik - case$expected$loglik) < 0.01
)

set.seed(1)
one_class_seconds <- cpu_seconds(one_class <- lcmm_model(case, 1, table)())
search <- list(fit = one_class, seconds_per_start = 0)
if (case$options$G > 1) search <- search_starts(model, one_class, request$starts)
write_reply(list(
  one_class_seconds = one_class_seconds,
  seconds_per_start = search$seconds_per_start,
  loglik = search$fit$loglik,
  converged = search$fit$conv == 1
))
