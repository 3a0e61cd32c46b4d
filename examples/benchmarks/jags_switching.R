# Independent classes with a current-value association, in JAGS. Called by jags_switching.py.
paths <- commandArgs(trailingOnly = TRUE)
request <- jsonlite::fromJSON(paths[1])
suppressMessages(library(rjags))

code <- "model {
  for (i in 1:subjects) { u[i, 1:2] ~ dmnorm(zero, precision) }
  for (j in 1:occasions) {
    second[j] ~ dbern(ilogit(gate[1] + gate[2] * no_aids[j]))
    level[j] <- intercept[second[j] + 1] + drug_effect * drug[j] + u[subject[j], 1]
    trend[j] <- slope[second[j] + 1] + u[subject[j], 2]
  }
  for (r in 1:rows) { y[r] ~ dnorm(level[measured[r]] + trend[measured[r]] * time[r], pow(sd[second[measured[r]] + 1], -2)) }
  for (p in 1:intervals) {
    association[p] <- alpha[second[occasion[p]] + 1]
    base[p] <- log_rate + class_effect * second[occasion[p]] + drug_hazard * drug[occasion[p]] + log(shape) +
      association[p] * (level[occasion[p]] - 7)
    growth[p] <- association[p] * trend[occasion[p]]
    # Two Gauss-Legendre points for the cumulative hazard, and the zeros trick.
    zeros[p] ~ dpois(30 + exp(base[p] + (shape - 1) * log_early[p] + growth[p] * early[p]) * half[p] +
      exp(base[p] + (shape - 1) * log_late[p] + growth[p] * late[p]) * half[p] -
      died[p] * (base[p] + (shape - 1) * log_end[p] + growth[p] * end[p]))
  }
  for (k in 1:2) {
    gate[k] ~ dnorm(0, 0.04); intercept[k] ~ dnorm(7, 0.002); slope[k] ~ dnorm(0, 0.04)
    sd[k] ~ dlnorm(0.5, 0.4); alpha[k] ~ dnorm(0, 1.4)
  }
  drug_effect ~ dnorm(0, 0.0005); drug_hazard ~ dnorm(0, 0.06); class_effect ~ dnorm(0, 0.03)
  log_rate ~ dnorm(-1, 0.03); shape ~ dlnorm(0.3, 1)
  precision ~ dwish(wishart_scale, 3)
  covariance <- inverse(precision)
}"

monitored <- c("gate", "intercept", "slope", "sd", "alpha", "drug_effect", "drug_hazard", "class_effect", "log_rate",
             "shape", "covariance")
start <- proc.time()
inits <- lapply(seq_len(request$chains), function(chain) c(request$inits, .RNG.name = "base::Mersenne-Twister", .RNG.seed = chain))
model <- jags.model(textConnection(code), request$data, inits, request$chains, n.adapt = request$warmup, quiet = TRUE)
draws <- coda.samples(model, monitored, request$draws, progress.bar = "none")
seconds <- sum((proc.time() - start)[1:2])
jsonlite::write_json(list(seconds = seconds, draws = lapply(draws, function(chain) unname(as.matrix(chain)))),
                     paths[2], auto_unbox = TRUE, digits = 8)
