# Writes panel.csv and answers.csv. Run it in this folder, with the packages sandwich and nlme.
library(sandwich)
library(nlme)
set.seed(1)
n <- 90
d <- data.frame(row = 1:n, x = round(rnorm(n), 3), firm = sample(12, n, TRUE), w = round(runif(n, 0.5, 3), 2))
d$y <- round(0.02 * d$row + d$x + rnorm(12)[d$firm] / 2 + as.numeric(arima.sim(list(ar = 0.7), n)), 3)
d$alternating <- round(d$x + as.numeric(arima.sim(list(ar = -0.6), n)), 3)
d$count <- rpois(n, exp(0.5 + d$y / 4))
d$gappy <- ifelse(runif(n) < 0.3 | (d$row > 40 & d$row < 54), NA, d$y)
write.csv(d, "panel.csv", row.names = FALSE, na = "", quote = FALSE)

answers <- list()
fits <- list(
  plain = lm(y ~ row + x, d), weighted = lm(y ~ row + x, d, weights = w),
  poisson = glm(count ~ row + x, poisson, d, control = list(epsilon = 1e-14))
)
fits$poisson <- update(fits$poisson, start = coef(fits$poisson)) # so that its weights are those of its coefficients
for (name in names(fits)) {
  answers[[paste(name, "cluster")]] <- vcovCL(fits[[name]], cluster = d$firm, type = "HC1")
  answers[[paste(name, "HAC")]] <- NeweyWest(fits[[name]], lag = 5, prewhite = FALSE, adjust = TRUE)
}
answers[["gappy cluster"]] <- vcovCL(lm(gappy ~ row + x, d), cluster = ~firm, type = "HC1")
ar1 <- function(name, formula, ...) {
  fit <- gls(formula, d, corAR1(form = ~row), na.action = na.omit, ...)
  answers[[paste(name, "coef")]] <<- coef(fit)
  answers[[paste(name, "cov")]] <<- vcov(fit)
  answers[[paste(name, "rho")]] <<- coef(fit$modelStruct$corStruct, unconstrained = FALSE)
  answers[[paste(name, "dispersion")]] <<- fit$sigma^2
}
ar1("y", y ~ row + x)
ar1("alternating", alternating ~ row + x)
ar1("gappy", gappy ~ row + x)
ar1("weighted", y ~ row + x, weights = varFixed(~ I(1 / w)))
values <- sapply(answers, function(x) paste(sprintf("%.15g", x), collapse = ","))
writeLines(paste(names(answers), values, sep = ","), "answers.csv")
