# The time of one lcmm iteration, from a random start around a one-class fit of the first subjects.

source("lcmm_models.R")
case <- read_request()
table <- read.csv(case$file)
subject <- table[[case$data$subject]]

set.seed(1)
one_class <- lcmm_model(case, 1, table[subject %in% head(unique(subject), 300), ])()
model <- lcmm_model(case, table = table)
with_set_up <- cpu_seconds(fit <- model(B = call("random", one_class), maxiter = 1))
stopifnot(fit$niter == 1, is.finite(fit$loglik), fit$loglik != -1e9)
write_reply(list(seconds = with_set_up))
