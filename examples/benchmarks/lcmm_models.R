# Turns the arguments of JointData (case$data) and of fit (case$options) into calls of the installed lcmm package.

suppressPackageStartupMessages({
  library(survival)
  library(lcmm)
})

or_else <- function(value, default) if (is.null(value)) default else value
formula_of <- function(text) as.formula(text, env = globalenv())
right_side <- function(text) formula_of(sub(".*~", "~", text))
for_marker <- function(values, marker) values[min(marker, length(values))]

cpu_seconds <- function(expression) sum(system.time(expression)[c("user.self", "sys.self")])

read_request <- function() jsonlite::read_json(commandArgs(TRUE)[1], simplifyVector = TRUE)
write_reply <- function(reply) jsonlite::write_json(reply, commandArgs(TRUE)[2], auto_unbox = TRUE, digits = NA)

marker_arguments <- function(case, G, marker = 1) {
  data <- case$data
  fixed <- data$longitudinal[marker]
  arguments <- list(
    fixed = formula_of(fixed),
    random = formula_of(for_marker(or_else(data$random, paste("~", data$time)), marker)),
    idiag = isTRUE(case$options$diagonal)
  )
  if (G > 1) {
    arguments$mixture <- right_side(for_marker(or_else(data$mixture, fixed), marker))
    arguments$nwg <- identical(case$options$covariance, "proportional")
  }
  if (!is.null(case$options$link)) {
    arguments$link <- knotted(case$options$link, case$options$link_knots)
    arguments$intnodes <- case$options$link_knots
  }
  arguments
}

# lcmm counts the two outer knots.
knotted <- function(kind, interior) paste(length(interior) + 2, "manual", kind, sep = "-")

# In lcmm an effect is common to the causes unless wrapped in cause(); in pyrojlcm it is the other way round.
survival_formula <- function(text, table, G) {
  original <- formula_of(text)
  outcome <- original[[2]]
  competing <- max(eval(outcome[[length(outcome)]], table)) > 1
  translate <- function(term) {
    if (G == 1) term <- sub("mixture\\((.*?)\\)", "\\1", term)
    if (startsWith(term, "common(")) return(sub("^common\\((.*)\\)$", "\\1", term))
    if (competing) sprintf("cause(%s)", term) else term
  }
  effects <- vapply(labels(terms(original)), translate, "")
  reformulate(if (length(effects)) effects else "1", outcome, env = globalenv())
}

survival_arguments <- function(case, table, G) {
  options <- case$options
  hazard <- or_else(options$hazard, "weibull")
  types <- c(specific = "Specific", proportional = "PH", common = "Common")
  arguments <- list(
    survival = survival_formula(case$data$survival, table, G),
    hazard = if (hazard == "weibull") "Weibull" else knotted(hazard, options$hazard_knots),
    hazardtype = types[[if (G > 1) or_else(options$class_hazards, "specific") else "specific"]]
  )
  arguments$hazardnodes <- options$hazard_knots
  arguments
}

# Returns function(...) that fits the case with G classes; its arguments, such as B and maxiter, go to lcmm.
lcmm_model <- function(case, G = case$options$G, table = read.csv(case$file)) {
  shared <- list(subject = case$data$subject, ng = G, data = table)
  membership <- if (G > 1 && !is.null(case$data$membership)) list(classmb = formula_of(case$data$membership))
  markers <- seq_along(case$data$longitudinal)
  if (is.null(case$data$survival)) {
    fitter <- "hlme"
    arguments <- marker_arguments(case, G)
  } else if (length(markers) == 1) {
    fitter <- "Jointlcmm"
    arguments <- c(marker_arguments(case, G), survival_arguments(case, table, G))
  } else {
    fitter <- "mpjlcmm"
    submodels <- lapply(markers, function(marker) unfitted_marker(case, shared, marker))
    arguments <- c(list(longitudinal = submodels), survival_arguments(case, table, G))
  }
  function(...) do.call(fitter, c(arguments, shared, membership, list(...)))
}

# mpjlcmm reads each marker's structure from an hlme object, which need not be fitted.
unfitted_marker <- function(case, shared, marker) {
  one_class <- do.call("hlme", c(marker_arguments(case, 1, marker), modifyList(shared, list(ng = 1))))
  if (shared$ng == 1) return(one_class)
  do.call("hlme", c(marker_arguments(case, shared$ng, marker), shared, list(B = one_class, maxiter = 0)))
}

# The search of lcmm's gridsearch(), timed by stage: random starts around the one-class fit, then the best to the end.
search_starts <- function(model, one_class, starts, iterations = 30) {
  fits <- vector("list", starts)
  start_seconds <- cpu_seconds(
    for (start in seq_len(starts)) fits[[start]] <- model(B = call("random", one_class), maxiter = iterations)
  )
  best <- fits[[which.max(vapply(fits, function(fit) fit$loglik, 0))]]
  finish_seconds <- cpu_seconds(if (best$conv != 1) best <- model(B = best$best))
  list(fit = best, seconds_per_start = start_seconds / starts, finish_seconds = finish_seconds)
}
