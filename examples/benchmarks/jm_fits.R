# JM's shared-random-effects fit at tight tolerances. Called by jm_fits.py.
paths <- commandArgs(trailingOnly = TRUE)
request <- jsonlite::fromJSON(paths[1])
suppressMessages(library(JM))

visits <- read.csv(request$file)
case <- request$data
subjects <- visits[!duplicated(visits[[case$subject]]), ]
start <- proc.time()
marker <- do.call(lme, list(as.formula(case$longitudinal), visits, as.formula(paste(case$random, "|", case$subject))))
events <- do.call(coxph, list(as.formula(case$survival), subjects, x = TRUE, model = TRUE))
fit <- jointModel(marker, events, timeVar = case$time, method = "weibull-PH-aGH",
                  control = list(GHk = 9, iter.EM = 200, tol1 = 1e-6, tol2 = 1e-7, tol3 = 1e-12))
seconds <- sum((proc.time() - start)[1:2])
jsonlite::write_json(list(seconds = seconds, loglik = fit$logLik, association = unname(fit$coefficients$alpha)),
                     paths[2], auto_unbox = TRUE, digits = 10)
