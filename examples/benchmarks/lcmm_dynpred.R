# lcmm's side of lcmm_dynpred.py.

source("lcmm_models.R")
request <- read_request()
case <- request$case

# From the reference optimum, which takes an iteration or two and gives the covariance that the draws need.
fit <- lcmm_model(case)(B = case$estimates$value)
stopifnot(fit$conv == 1, abs(fit$loglik - case$expected$loglik) < 0.01)

newdata <- read.csv(request$newdata)
set.seed(1)
seconds <- cpu_seconds(
  predicted <- dynpred(
    fit, newdata, landmark = request$landmark, horizon = request$horizons, var.time = case$data$time,
    draws = TRUE, ndraws = request$draws
  )
)
write_reply(list(seconds = seconds, predicted = unname(predicted$pred)))
